FROM python:3.12-slim
COPY pyproject.toml README.md /src/
COPY worker /src/worker
RUN pip install --no-cache-dir '/src[redis]' && useradd --create-home --uid 10001 rerankq
USER 10001
# Made here so that a volume mounted on it belongs to this user.
RUN mkdir -p /home/rerankq/.cache
ENTRYPOINT ["rerankq"]
CMD ["serve"]
