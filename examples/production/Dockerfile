# From the root of a clone: docker build -f examples/production/Dockerfile .
FROM python:3.13-slim
COPY . /src
RUN pip install --no-cache-dir /src fastapi
COPY examples/fastapi_app.py /app/
WORKDIR /app
USER 65534
EXPOSE 8000 9000
# The list form, so that it is PID 1 and gets the signals. It needs no init.
CMD ["aiocluster", "run", "fastapi_app:app", "--host", "0.0.0.0", "--admin", "0.0.0.0:9000", "--log-format", "json"]
