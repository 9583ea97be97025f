from tests.manual.setups._network import batches, language_model

model, loader = language_model(), batches(rows=64)
