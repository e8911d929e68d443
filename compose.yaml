# Not run here: no Docker engine has started this file. First make its two secrets:
#
#   mkdir -m 700 secrets
#   openssl rand -hex 24 > secrets/password
#   docker build -t counterfoil . && docker run --rm counterfoil keys generate > secrets/keys.json
#   chmod 644 secrets/*    # the containers' users must read them, and the folder keeps others out
#
#   docker compose up -d
#   docker compose exec gateway counterfoil token create --scope mcp
services:
  database:
    image: postgres:15
    environment:
      POSTGRES_USER: counterfoil
      POSTGRES_PASSWORD_FILE: /run/secrets/password
    secrets: [password]
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, since the server that first sets the database up listens only on a socket.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=counterfoil]
      interval: 2s
      retries: 30
    restart: unless-stopped

  gateway:
    build: .
    image: counterfoil
    # Behind a TLS proxy, add: --public-url, https://tools.example.com
    command: [serve, --host, 0.0.0.0]
    # libpq takes a password from a file only if that is private, and a mounted secret is not. So it is copied.
    entrypoint:
      - sh
      - -c
      - (umask 077 && printf '*:*:*:*:%s\n' "$$(cat /run/secrets/password)" > "$$PGPASSFILE") && exec counterfoil "$$@"
      - counterfoil
    environment:
      COUNTERFOIL_DATABASE_URL: postgresql://counterfoil@database/counterfoil
      COUNTERFOIL_KEYS_FILE: /run/secrets/keys
      PGPASSFILE: /tmp/pgpass
    secrets: [keys, password]
    volumes:
      - home:/var/lib/counterfoil
      # - ./counterfoil.toml:/etc/counterfoil/counterfoil.toml:ro
    tmpfs: [/tmp]
    ports: ["127.0.0.1:8750:8750"]
    depends_on:
      database: { condition: service_healthy }
    # Reaps what stdio sources leave behind, and passes SIGTERM on.
    init: true
    # Calls drain for up to 20 s, and their records then have 10 s more to be stored.
    stop_grace_period: 45s
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped

secrets:
  keys: { file: secrets/keys.json }
  password: { file: secrets/password }

volumes:
  database:
  home:
