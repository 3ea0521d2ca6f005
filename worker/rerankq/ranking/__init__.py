"""Ranking methods and their composition: async functions of a model protocol. No torch, no Kafka."""
