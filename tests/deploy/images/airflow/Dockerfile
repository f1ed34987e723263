# Stands in for apache/airflow's slim image. It has that image's user, folders, permissions,
# variables and init, but Debian's Python and fewer of its system packages.
ARG DEBIAN
ARG FILES
FROM $FILES AS files
FROM $DEBIAN

ENV LANG=C.UTF-8 LC_ALL=C.UTF-8 PIP_CACHE_DIR=/tmp/.cache/pip \
    AIRFLOW_HOME=/opt/airflow VIRTUAL_ENV=/home/airflow/.local \
    PATH=/root/bin:/home/airflow/.local/bin:$PATH
RUN useradd --uid 50000 --gid 0 --create-home airflow \
    && install -d -o airflow -g 0 -m 775 /opt/airflow /opt/airflow/dags /opt/airflow/logs \
    && chmod g+w /etc/passwd && chmod 700 /root

# The engine has no network access, so pip takes every package from this folder.
COPY --from=files / /wheels/
RUN printf '[global]\nno-index = true\nfind-links = /wheels\n' > /etc/pip.conf

USER 50000
# As in the upstream image, group 0 may write everywhere, and there is no bytecode.
RUN umask 002 && python3 -m venv "$VIRTUAL_ENV" \
    && pip install --no-cache-dir --no-compile --upgrade pip \
    && pip install --no-cache-dir --no-compile apache-airflow \
    && chmod -R g+rwX /home/airflow

COPY entrypoint /entrypoint
ENV DUMB_INIT_SETSID=1 AIRFLOW__CORE__LOAD_EXAMPLES=false
WORKDIR /opt/airflow
EXPOSE 8080
ENTRYPOINT ["/usr/bin/dumb-init", "--", "/entrypoint"]
CMD []
