# Stands in for the official postgres image: its user, folders, volume and stop signal, with
# conda-forge's build of the server.
ARG DEBIAN
ARG FILES
FROM $FILES AS files
FROM $DEBIAN

# A conda environment works only at the path where it was installed.
ARG PREFIX
COPY --from=files / $PREFIX/
ENV PATH=$PATH:$PREFIX/bin PGDATA=/var/lib/postgresql/18/docker LANG=C.UTF-8
RUN chmod 755 /root && groupadd --gid 999 postgres \
    && useradd --system --uid 999 --gid 999 --home-dir /var/lib/postgresql postgres \
    && install -d -o postgres -g postgres -m 1777 /var/lib/postgresql

COPY entrypoint /entrypoint
VOLUME /var/lib/postgresql
STOPSIGNAL SIGINT
EXPOSE 5432
ENTRYPOINT ["/entrypoint"]
CMD ["postgres"]
