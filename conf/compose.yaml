# Elasticsearch, Kibana and Molehill on one machine, for trying it out. See docs/deployment.md.
# Sign-in is required, but traffic between the containers is not encrypted.
name: molehill

x-molehill: &molehill
  build: ..
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-addresses: &addresses
  MOLEHILL_ELASTICSEARCH__URL: http://elasticsearch:9200
  # Alerts link to it, so it must work in the browser too, which takes any name under .localhost for loopback.
  MOLEHILL_KIBANA__URL: http://kibana.localhost:5601
  # Docker passes its own proxy settings to containers, and a proxy cannot resolve a service name.
  no_proxy: elasticsearch

services:
  elasticsearch:
    image: elasticsearch:${STACK_VERSION:-9.6.0}
    environment:
      discovery.type: single-node
      xpack.security.enabled: "true"
      xpack.security.http.ssl.enabled: "false"
      ELASTIC_PASSWORD: ${ELASTIC_PASSWORD:?set it to a new password, as from openssl rand -hex 24}
    mem_limit: 2g
    ports: ["127.0.0.1:9200:9200"]
    volumes: ["elasticsearch:/usr/share/elasticsearch/data"]
    healthcheck:
      test: [CMD-SHELL, 'curl -fs -u "elastic:$$ELASTIC_PASSWORD" http://localhost:9200/_cluster/health']
      interval: 5s
      retries: 60
    restart: unless-stopped

  # Gives Kibana and the agent their own accounts. The role is the one that `molehill setup --dry-run` prints.
  accounts:
    <<: *molehill
    depends_on:
      elasticsearch: {condition: service_healthy}
    environment:
      <<: *addresses
      MOLEHILL_ELASTICSEARCH__USERNAME: elastic
      MOLEHILL_ELASTICSEARCH__PASSWORD: ${ELASTIC_PASSWORD:?}
      KIBANA_PASSWORD: ${KIBANA_PASSWORD:?set it to a new password, as from openssl rand -hex 24}
      AGENT_PASSWORD: ${AGENT_PASSWORD:?set it to a new password, as from openssl rand -hex 24}
    command: [setup, --accounts]

  setup:
    <<: *molehill
    depends_on:
      kibana: {condition: service_healthy}
    environment:
      <<: *addresses
      MOLEHILL_ELASTICSEARCH__USERNAME: elastic
      MOLEHILL_ELASTICSEARCH__PASSWORD: ${ELASTIC_PASSWORD:?}
    command: [setup]

  kibana:
    image: kibana:${STACK_VERSION:-9.6.0}
    depends_on:
      accounts: {condition: service_completed_successfully}
    environment:
      ELASTICSEARCH_HOSTS: http://elasticsearch:9200
      ELASTICSEARCH_USERNAME: kibana_system
      ELASTICSEARCH_PASSWORD: ${KIBANA_PASSWORD:?}
      # Detection rules do not run without it.
      XPACK_ENCRYPTEDSAVEDOBJECTS_ENCRYPTIONKEY: ${KIBANA_KEY:?set it to at least 32 random characters}
    networks:
      default: {aliases: [kibana.localhost]}
    ports: ["127.0.0.1:5601:5601"]
    healthcheck:
      # It also answers 200 while it is degraded.
      test:
        - CMD-SHELL
        - >-
          curl -fs -u "kibana_system:$$ELASTICSEARCH_PASSWORD" http://localhost:5601/api/status
          | grep -q '"overall":{"level":"available"'
      interval: 5s
      retries: 120
    restart: unless-stopped

  molehill:
    <<: *molehill
    depends_on:
      setup: {condition: service_completed_successfully}
    environment:
      <<: *addresses
      MOLEHILL_ELASTICSEARCH__USERNAME: molehill
      MOLEHILL_ELASTICSEARCH__PASSWORD: ${AGENT_PASSWORD:?}
      MOLEHILL_MONITORING__ADDRESS: 0.0.0.0
    ports: ["127.0.0.1:9478:9478"]
    volumes: ["molehill:/var/lib/molehill"]
    restart: unless-stopped

volumes:
  elasticsearch:
  molehill:
