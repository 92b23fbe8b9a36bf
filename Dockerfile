# The gateway, clock and scaler, and workers beside an engine:   docker build -t inferq .
# With the built-in engine too:   docker build -t inferq --build-arg EXTRAS=kubernetes,local .
FROM python:3.11-slim

ARG EXTRAS=kubernetes
COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[${EXTRAS}]" \
    && useradd --uid 10001 --create-home inferq

USER 10001
WORKDIR /home/inferq
ENV PYTHONUNBUFFERED=1
EXPOSE 8000
ENTRYPOINT ["inferq"]
# Beyond loopback the gateway needs INFERQ_ADMIN_KEY.
CMD ["web", "--host", "0.0.0.0"]
