"""What a notebook expects of Jupyter, Colab and Kaggle, and what of that a run leaves out."""
