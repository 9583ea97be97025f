import transformers

transformers.GPT2Config(n_layer=6).save_pretrained("my-model")
