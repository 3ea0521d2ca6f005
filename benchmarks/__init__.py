"""Speed and quality measurements, each with its targets. docs/performance.md describes them."""
