# A standing server's machine: `docker compose -f docker-compose.standing-server.yml up -d`. See docs/reference/containers.md.
#
#   UNSKEW_KIT      the server's kit                                    (./kits/server)
#   UNSKEW_FOLDER   code, test sets and models that jobs may name       (none)
#   UNSKEW_RESULTS  a folder for the queue and the jobs; it must exist  (./results)
#   UNSKEW_PORT     the port that sites and operators dial              (8443)
#   UNSKEW_OPTIONS  more flags for `unskew serve --stay`
#   UNSKEW_USER     the uid:gid that owns the kit and results           (1000:1000)
name: unskew-server

services:
  server:
    extends: {file: docker/party.yml, service: machine}
    restart: unless-stopped
    ports: ["${UNSKEW_PORT:-8443}:8443"]
    # What is downloaded outlives the container.
    environment: {HF_HOME: /results/.cache/huggingface, TORCH_HOME: /results/.cache/torch}
    # Where a module:factory model's file is looked for.
    working_dir: /node/job
    # A missing folder is an error here; left to itself, Docker would create an empty one that root owns.
    volumes:
      - type: bind
        source: ${UNSKEW_KIT:-./kits/server}
        target: /node/kit
        read_only: true
        bind: {create_host_path: false}
      # A mount cannot be left out, so the default is a folder that every checkout has, with nothing private.
      - type: bind
        source: ${UNSKEW_FOLDER:-./docker}
        target: /node/job
        read_only: true
        bind: {create_host_path: false}
      - type: bind
        source: ${UNSKEW_RESULTS:-./results}
        target: /results
        bind: {create_host_path: false}
    command: serve --stay --kit /node/kit --listen 0.0.0.0:8443 --out /results ${UNSKEW_OPTIONS:-}
