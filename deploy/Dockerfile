# The tag's Airflow must be the one in requirements.txt.
FROM apache/airflow:slim-3.3.2-python3.11

USER root
# A new volume takes the owner and mode of the folder that it covers. The services run as the
# user's own id in group 0, so the group must be able to write.
RUN install -d -o airflow -g 0 -m 2775 \
    /opt/cotenant /var/lib/cotenant/artifacts /var/lib/cotenant/logs
USER airflow

COPY --chown=airflow:0 requirements.txt requirements-celery.txt /opt/cotenant/
RUN pip install --no-cache-dir \
    -r /opt/cotenant/requirements.txt -r /opt/cotenant/requirements-celery.txt
# The base image has no bytecode, so each new container would compile Airflow again. This skips the
# few files that are not valid Python, such as templates.
RUN python -c 'import compileall, site; compileall.compile_dir(site.getsitepackages()[0], quiet=2)'

COPY --chown=airflow:0 . /opt/cotenant/
# The checkout's files may be readable by their owner alone.
RUN chmod -R g+rX /opt/cotenant && pip install --no-cache-dir --no-deps /opt/cotenant
