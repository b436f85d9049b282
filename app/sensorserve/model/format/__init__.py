"""The model file. Every format version becomes a Network and a ModelCard here."""
