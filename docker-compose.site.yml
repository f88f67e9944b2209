# A site's machine, for one job: `docker compose -f docker-compose.site.yml up`. See docs/reference/containers.md.
#
#   UNSKEW_SERVER   the server's HOST:PORT
#   UNSKEW_DATA     this site's file or image folder, inside UNSKEW_FOLDER
#   UNSKEW_FOLDER   the folder with the data                            (./data)
#   UNSKEW_KIT      this site's kit                                     (./kit)
#   UNSKEW_RESULTS  a folder for its state and the model; it must exist (./results)
#   UNSKEW_OPTIONS  more flags for `unskew join`, such as "--accept HASH"
#   UNSKEW_USER     the uid:gid that owns the kit and results           (1000:1000)
name: unskew-site

services:
  site:
    extends: {file: docker/party.yml, service: machine}
    # A site opens no port to probe. It is unhealthy once bad input has stopped it.
    healthcheck: {test: [CMD, test, "!", -e, /tmp/unskew-held]}
    environment:
      XDG_STATE_HOME: /results/.state
      HTTPS_PROXY: ${HTTPS_PROXY:-${https_proxy:-}}
      NO_PROXY: ${NO_PROXY:-${no_proxy:-}}
    # Where a module:factory model's file is looked for.
    working_dir: /node/data
    # A missing folder is an error here; left to itself, Docker would create an empty one that root owns.
    volumes:
      - type: bind
        source: ${UNSKEW_KIT:-./kit}
        target: /node/kit
        read_only: true
        bind: {create_host_path: false}
      - type: bind
        source: ${UNSKEW_FOLDER:-./data}
        target: /node/data
        read_only: true
        bind: {create_host_path: false}
      - type: bind
        source: ${UNSKEW_RESULTS:-./results}
        target: /results
        bind: {create_host_path: false}
    command: >-
      join --kit /node/kit --server "${UNSKEW_SERVER:?give the address of the server as HOST:PORT}"
      --data "/node/data/${UNSKEW_DATA:?name the data of this site inside UNSKEW_FOLDER}" --out /results
      ${UNSKEW_OPTIONS:-}
