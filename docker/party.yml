# What the services of the compose files share. It is not run by itself.
services:
  image:
    image: unskew:cpu
    build:
      context: ..
      dockerfile: docker/Dockerfile
      # A build sees no variable of your shell unless it is named here.
      args:
        EXTRAS: ${UNSKEW_EXTRAS:-}
        HTTP_PROXY:
        HTTPS_PROXY:
        NO_PROXY:
        http_proxy:
        https_proxy:
        no_proxy:
    # It is built when it is missing, and never looked for in a registry. `up --build` builds it again.
    pull_policy: never

  # A server or a site on a machine of its own.
  machine:
    extends: image
    user: ${UNSKEW_USER:-1000:1000}
    init: true
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
    # In place of a restart policy, which would also restart it after bad input.
    entrypoint: [python, /opt/supervise.py]
    stop_grace_period: 1m
