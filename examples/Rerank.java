// Sends one request with Kafka's own client, and prints its result.
// With kafka-clients and slf4j-api in libs/: java -cp 'libs/*' Rerank.java localhost:9092

import java.nio.ByteBuffer;
import java.time.Duration;
import java.time.Instant;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.TimeoutException;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

public class Rerank {
    static final String REQUEST = """
        {"query": "how do I rotate an API key", "top_n": 1, "documents":
         ["Logs rotate nightly.", "To rotate an API key, create a new one and revoke the old."]}""";

    public static void main(String[] args) throws Exception {
        Map<String, Object> settings = Map.of("bootstrap.servers", args.length > 0 ? args[0] : "localhost:9092");
        var replies = new TopicPartition("rerank.results", 0);
        var correlationId = UUID.randomUUID().toString().getBytes();
        var request = new ProducerRecord<String, String>("rerank.requests", REQUEST);
        request.headers()
            .add("kafka_correlationId", correlationId)
            .add("kafka_replyPartition", ByteBuffer.allocate(4).putInt(replies.partition()).array());

        try (var producer = new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer());
             var consumer = new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer())) {
            // The position is fixed before sending, so that the result cannot come too quickly to be seen.
            consumer.assign(List.of(replies));
            consumer.seek(replies, consumer.endOffsets(List.of(replies)).get(replies));
            producer.send(request).get();
            for (var limit = Instant.now().plusSeconds(60); Instant.now().isBefore(limit); ) {
                for (var record : consumer.poll(Duration.ofSeconds(1))) {
                    var header = record.headers().lastHeader("kafka_correlationId");
                    if (header != null && Arrays.equals(header.value(), correlationId)) {
                        System.out.println(record.value());
                        return;
                    }
                }
            }
            throw new TimeoutException("no result: is a worker running?");
        }
    }
}
