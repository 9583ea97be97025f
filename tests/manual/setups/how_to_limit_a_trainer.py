from tests.manual.setups._network import batches, language_model

model, loader = language_model(), batches()
dataset = [{"input_ids": row, "labels": row} for batch in loader for row in batch["input_ids"]]
