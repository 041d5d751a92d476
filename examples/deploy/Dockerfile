# From the top of the repository:
#   docker build -f examples/deploy/Dockerfile -t tensorbind:0.1.0 .
# For a GPU, add --build-arg EXTRAS=serve,cuda and run with --gpus all. The server takes a GPU that works;
# give --device=cuda after the models' folder to refuse the CPU.
FROM python:3.11-slim

ARG EXTRAS=serve
COPY pyproject.toml README.md LICENSE /source/
COPY sdk /source/sdk
RUN pip install --no-cache-dir "/source[${EXTRAS}]" && rm -r /source

RUN useradd --uid 10001 --create-home server
USER 10001
EXPOSE 8000 8001

# A container's own loopback cannot be reached from outside it. Choose who can connect when you publish the port.
# `docker stop` kills after 10 seconds, so the drain must end before that.
ENTRYPOINT ["tensorbind", "serve", "--host=0.0.0.0", "--device=auto", "--drain-seconds=8"]
CMD ["/models"]
