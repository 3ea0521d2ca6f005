#!/bin/sh
# Sends one request with kcat, and prints its result: examples/kcat.sh localhost:9092
set -eu
servers=${1:-localhost:9092}
key="kcat-$$"
since="s@$(date +%s)000"
request='{"query": "how do I rotate an API key", "top_n": 1, "documents": ["Logs rotate nightly.", "To rotate an API key, create a new one and revoke the old."]}'

echo "$request" | kcat -b "$servers" -P -t rerank.requests -k "$key"

# A result has its request's key. Each try reads what has been published since the request left.
for _ in $(seq 60); do
    kcat -b "$servers" -C -t rerank.results -o "$since" -e -q -K ' ' | sed -n "s/^$key //p" | grep . && exit
    sleep 0.5
done
echo "no result: is a worker running?" >&2
exit 1
