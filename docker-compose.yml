# A whole federation on one host: `docker compose up`. See docs/reference/containers.md.
#
#   UNSKEW_JOB     the job file, relative to UNSKEW_FOLDER   (examples/digits.toml)
#   UNSKEW_FOLDER  the folder with the job and its data      (this one)
#   UNSKEW_METHOD  a method, in place of the job's own
#   UNSKEW_SET     more keys, such as "passes=20 seed=1"
#   UNSKEW_RUN     the result goes to results/UNSKEW_RUN     (the method, or "run")
#   UNSKEW_USER    the uid:gid that runs it all              (1000:1000)
name: unskew

x-party: &party
  image: unskew:cpu
  pull_policy: never
  user: ${UNSKEW_USER:-1000:1000}
  init: true
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  healthcheck: {disable: true}
  environment: &environment
    RUN: ${UNSKEW_RUN:-${UNSKEW_METHOD:-run}}
    # The containers share this host's cores.
    OMP_NUM_THREADS: "1"

# A job of fewer than ten sites leaves the last containers without a kit, and they end at once.
# Docker may hand containers the host's proxy, which cannot reach the server from outside; hence --proxy "".
x-site: &site
  <<: *party
  depends_on:
    server: {condition: service_healthy}
  entrypoint: [sh, -c]
  command:
    - >-
      test -d /node/kit || exit 0;
      cd /node/code &&
      exec unskew join --kit /node/kit --server server:8443 --proxy "" --data /node/data/*
      --out "/node/runs/$$RUN" $$(cat /node/options)

x-root: &root
  <<: *party
  user: "0:0"
  cap_add: [CHOWN, DAC_OVERRIDE, FOWNER]
  network_mode: none
  entrypoint: [sh, -ec]

x-project: &project
  type: bind
  source: ${UNSKEW_FOLDER:-.}
  target: /project
  read_only: true
  bind: {create_host_path: false}

x-every-volume: &every-volume
  - prepare:/volumes/prepare
  - server:/volumes/server
  - site-0:/volumes/site-0
  - site-1:/volumes/site-1
  - site-2:/volumes/site-2
  - site-3:/volumes/site-3
  - site-4:/volumes/site-4
  - site-5:/volumes/site-5
  - site-6:/volumes/site-6
  - site-7:/volumes/site-7
  - site-8:/volumes/site-8
  - site-9:/volumes/site-9
  - ./results:/results
  - *project

services:
  # Docker creates volumes and ./results as root. This step hands them over.
  folders:
    <<: *root
    extends: {file: docker/party.yml, service: image}
    environment:
      <<: *environment
      OWNER: ${UNSKEW_USER:-1000:1000}
    volumes: *every-volume
    command:
      - >-
        test ! -e "/results/$$RUN/result.json" ||
        { echo "results/$$RUN holds a finished run. Name a new one with UNSKEW_RUN."; exit 2; };
        mkdir -p "/results/$$RUN";
        find /results -maxdepth 0 -user 0 -exec chown --reference=/project {} +;
        chown -R "$$OWNER" /volumes/* "/results/$$RUN";
        chmod go= /volumes/* "/results/$$RUN"

  # Splits the data, provisions the kits, and puts each party's share in that party's volume.
  prepare:
    <<: *party
    depends_on:
      folders: {condition: service_completed_successfully}
    environment:
      <<: *environment
      HOME: /volumes/prepare
    volumes: *every-volume
    entrypoint: [python, /opt/prepare.py]
    command:
      - /project/${UNSKEW_JOB:-examples/digits.toml}
      - /volumes
      - /results/${UNSKEW_RUN:-${UNSKEW_METHOD:-run}}
      - ${UNSKEW_METHOD:+method.name=}${UNSKEW_METHOD:-} ${UNSKEW_SET:-}

  server:
    <<: *party
    depends_on:
      prepare: {condition: service_completed_successfully}
    healthcheck: {interval: 3s}
    stop_grace_period: 1m
    volumes:
      - server:/node
      - ./results/${UNSKEW_RUN:-${UNSKEW_METHOD:-run}}:/results
    command: [serve, /node/job/job.toml, --kit, /node/kit, --listen, "0.0.0.0:8443", --out, /results]

  # Only their owner can read the results. Unless UNSKEW_USER names one, that is the owner of UNSKEW_FOLDER.
  results:
    <<: *root
    depends_on:
      server: {condition: service_completed_successfully}
    environment:
      <<: *environment
      OWNER: ${UNSKEW_USER:-}
    volumes: [./results:/results, *project]
    command: ['test -n "$$OWNER" || chown -R --reference=/project "/results/$$RUN"']

  site-0: {<<: *site, volumes: ["site-0:/node"]}
  site-1: {<<: *site, volumes: ["site-1:/node"]}
  site-2: {<<: *site, volumes: ["site-2:/node"]}
  site-3: {<<: *site, volumes: ["site-3:/node"]}
  site-4: {<<: *site, volumes: ["site-4:/node"]}
  site-5: {<<: *site, volumes: ["site-5:/node"]}
  site-6: {<<: *site, volumes: ["site-6:/node"]}
  site-7: {<<: *site, volumes: ["site-7:/node"]}
  site-8: {<<: *site, volumes: ["site-8:/node"]}
  site-9: {<<: *site, volumes: ["site-9:/node"]}

volumes:
  prepare:
  server:
  site-0:
  site-1:
  site-2:
  site-3:
  site-4:
  site-5:
  site-6:
  site-7:
  site-8:
  site-9:
