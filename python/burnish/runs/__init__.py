"""What the language-model trainers and `CTRTrainer` share. Nothing here imports transformers."""
