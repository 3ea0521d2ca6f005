"""Sends one request with aiokafka alone, and prints its result: python plain_aiokafka.py localhost:9092"""

import asyncio
import json
import sys
import uuid

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition

REQUEST = {
    "query": "how do I rotate an API key",
    "documents": ["Logs rotate nightly.", "To rotate an API key, create a new one and revoke the old."],
    "top_n": 1,
}


async def main(servers: str = "localhost:9092") -> None:
    replies = TopicPartition("rerank.results", 0)
    correlation = ("correlation_id", uuid.uuid4().hex.encode())
    headers = [correlation, ("kafka_replyPartition", replies.partition.to_bytes(4, "big"))]
    async with (
        AIOKafkaProducer(bootstrap_servers=servers, acks="all") as producer,
        AIOKafkaConsumer(bootstrap_servers=servers) as consumer,
        asyncio.timeout(60),
    ):
        # The position is fixed before sending, so that the result cannot come too quickly to be seen.
        consumer.assign([replies])
        await consumer.seek_to_end(replies)
        await producer.send_and_wait("rerank.requests", json.dumps(REQUEST).encode(), headers=headers)
        async for record in consumer:
            if correlation in record.headers:
                print(record.value.decode())
                return


asyncio.run(main(*sys.argv[1:]))
