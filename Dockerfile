# Not run here: no Docker engine has built this file. Its commands were run by hand, on the files that it copies.
FROM python:3.11-slim AS build
WORKDIR /src
COPY pyproject.toml constraints.txt README.md ./
COPY alembic alembic
COPY server server
COPY admin admin
# Give "postgres,otel" for OpenTelemetry.
ARG EXTRAS=postgres
RUN python -m venv --without-pip /opt/counterfoil \
    && python -m pip --python /opt/counterfoil/bin/python install --no-cache-dir --constraint constraints.txt ".[$EXTRAS]"

FROM python:3.11-slim
RUN useradd --uid 10001 --user-group --create-home counterfoil \
    && install -d -o counterfoil -g counterfoil -m 700 /var/lib/counterfoil /etc/counterfoil
COPY --from=build /opt/counterfoil /opt/counterfoil
ENV PATH=/opt/counterfoil/bin:$PATH COUNTERFOIL_HOME=/var/lib/counterfoil COUNTERFOIL_LOG_FORMAT=json
USER 10001:10001
# Mount counterfoil.toml here. Without one, the example task tracker is served.
WORKDIR /etc/counterfoil
VOLUME /var/lib/counterfoil
EXPOSE 8750
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD ["python", "-I", "-c", "import http.client, sys; c = http.client.HTTPConnection('127.0.0.1', 8750, timeout=4); c.request('GET', '/readyz'); sys.exit(c.getresponse().status != 200)"]
# No shell in between, so that SIGTERM reaches the server. It drains for up to 20 s: run with --stop-timeout 45 --init.
ENTRYPOINT ["counterfoil"]
CMD ["serve", "--host", "0.0.0.0"]
