"""`portackpt convert`. Whatever `load` opens is read as entries, and written in any format."""
