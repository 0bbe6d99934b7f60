FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release

FROM debian:bookworm-slim AS runtime
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates tzdata \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o 65532 -g 65532 -m 700 /var/lib/cachewarden \
    && ln -s cachewarden /usr/local/bin/redis_exporter \
    && ln -s /usr/local/bin/cachewarden /redis_exporter
COPY --from=build /source/target/release/cachewarden /usr/local/bin/
USER 65532:65532

# `--target exporter`: for charts and operators that set an exporter's image, but not its command.
FROM runtime AS exporter
EXPOSE 9121
ENTRYPOINT ["redis_exporter"]

FROM runtime
# This makes /var/lib/cachewarden the default state directory, for `docker exec NAME cachewarden status` too.
ENV XDG_STATE_HOME=/var/lib
VOLUME /var/lib/cachewarden
EXPOSE 19121
ENTRYPOINT ["cachewarden"]
CMD ["run", "--listen", "0.0.0.0:19121"]
