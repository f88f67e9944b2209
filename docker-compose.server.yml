# The server's machine, for one job: `docker compose -f docker-compose.server.yml up`. See docs/reference/containers.md.
#
#   UNSKEW_KIT      the server's kit                            (./kits/server)
#   UNSKEW_FOLDER   the folder with the job and its test data   (./job)
#   UNSKEW_JOB      the job file in that folder                 (job.toml)
#   UNSKEW_RESULTS  a folder for the run; it must exist         (./results)
#   UNSKEW_PORT     the port that the sites dial                (8443)
#   UNSKEW_OPTIONS  more flags for `unskew serve`
#   UNSKEW_USER     the uid:gid that owns the kit and results   (1000:1000)
name: unskew-server

services:
  server:
    extends: {file: docker/party.yml, service: machine}
    ports: ["${UNSKEW_PORT:-8443}:8443"]
    # A missing folder is an error here; left to itself, Docker would create an empty one that root owns.
    volumes:
      - type: bind
        source: ${UNSKEW_KIT:-./kits/server}
        target: /node/kit
        read_only: true
        bind: {create_host_path: false}
      - type: bind
        source: ${UNSKEW_FOLDER:-./job}
        target: /node/job
        read_only: true
        bind: {create_host_path: false}
      - type: bind
        source: ${UNSKEW_RESULTS:-./results}
        target: /results
        bind: {create_host_path: false}
    command: >-
      serve "/node/job/${UNSKEW_JOB:-job.toml}" --kit /node/kit --listen 0.0.0.0:8443 --out /results
      ${UNSKEW_OPTIONS:-}
