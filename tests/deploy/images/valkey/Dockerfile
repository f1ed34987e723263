# Stands in for valkey/valkey: its user, folder and volume, with conda-forge's build of the server.
ARG DEBIAN
ARG FILES
FROM $FILES AS files
FROM $DEBIAN

COPY --from=files / /opt/valkey/
ENV PATH=$PATH:/opt/valkey/bin
RUN groupadd --gid 999 valkey && useradd --system --uid 999 --gid 999 valkey \
    && install -d -o valkey -g valkey /data

COPY entrypoint /entrypoint
VOLUME /data
WORKDIR /data
EXPOSE 6379
ENTRYPOINT ["/entrypoint"]
CMD ["valkey-server"]
