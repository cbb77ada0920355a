"""A density in the roles of a classifier, an imputer and an outlier detector."""
