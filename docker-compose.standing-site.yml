# A standing site's machine: `docker compose -f docker-compose.standing-site.yml up -d`. See docs/reference/containers.md.
#
#   UNSKEW_SERVER   the server's HOST:PORT
#   UNSKEW_DATA     this site's file or image folder, inside UNSKEW_FOLDER
#   UNSKEW_FOLDER   the folder with the data                              (./data)
#   UNSKEW_KIT      this site's kit                                       (./kit)
#   UNSKEW_POLICY   the folder with policy.toml, and the ledger beside it (./policy)
#   UNSKEW_RESULTS  a folder for its state and the models; it must exist  (./results)
#   UNSKEW_OPTIONS  more flags for `unskew join --stay`
#   UNSKEW_USER     the uid:gid that owns the kit, policy and results     (1000:1000)
name: unskew-site

services:
  site:
    extends: {file: docker-compose.site.yml, service: site}
    restart: unless-stopped
    # What is downloaded outlives the container.
    environment: {HF_HOME: /results/.cache/huggingface}
    volumes:
      - type: bind
        source: ${UNSKEW_POLICY:-./policy}
        target: /node/policy
        bind: {create_host_path: false}
    command: >-
      join --stay --kit /node/kit --server "${UNSKEW_SERVER:?give the address of the server as HOST:PORT}"
      --data "/node/data/${UNSKEW_DATA:?name the data of this site inside UNSKEW_FOLDER}" --out /results
      --policy /node/policy/policy.toml ${UNSKEW_OPTIONS:-}
