# Three nodes on one machine, at 127.0.0.1:7400, 7410 and 7420. See docs/operations.md.
version: "3.7"

x-node: &node
  image: ${LOCKSTEP_IMAGE:-lockstep}
  build:
    context: .
    dockerfile: cluster/Dockerfile
    target: ${LOCKSTEP_IMAGE_TARGET:-source}
  environment:
    LOCKSTEP_LISTEN: 0.0.0.0:7400
    LOCKSTEP_PEER_LISTEN: 0.0.0.0:7401
    LOCKSTEP_PEERS: n1:7401,n2:7401,n3:7401
    # Only this machine and these containers can reach the nodes. Set up tokens and TLS before changing that.
    LOCKSTEP_INSECURE: "true"
  healthcheck:
    test: [CMD, /usr/bin/lockstep, cluster, ready]
    interval: 2s
    timeout: 5s
    retries: 5
    start_period: 60s
  restart: unless-stopped
  stop_grace_period: 30s
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  n1:
    <<: *node
    command: [serve, --name, n1, --peer-advertise, "n1:7401"]
    ports: ["127.0.0.1:${LOCKSTEP_PORT_1:-7400}:7400"]
    volumes: ["n1:/var/lib/lockstep"]
  n2:
    <<: *node
    command: [serve, --name, n2, --peer-advertise, "n2:7401"]
    ports: ["127.0.0.1:${LOCKSTEP_PORT_2:-7410}:7400"]
    volumes: ["n2:/var/lib/lockstep"]
  n3:
    <<: *node
    command: [serve, --name, n3, --peer-advertise, "n3:7401"]
    ports: ["127.0.0.1:${LOCKSTEP_PORT_3:-7420}:7400"]
    volumes: ["n3:/var/lib/lockstep"]

volumes:
  n1:
  n2:
  n3:
