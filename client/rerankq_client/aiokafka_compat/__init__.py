"""Every use of aiokafka's private API, by the clients and by the worker.

Check this package against aiokafka's source before allowing a new release of it.
"""
