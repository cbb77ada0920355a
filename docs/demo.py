"""Fit Fisher's iris measurements, which ship with scikit-learn. Run by `make demo`."""

import jax
import pandas as pd
from sklearn.datasets import load_iris

import latentmix as lm

iris = load_iris(as_frame=True)
fit = lm.fit(jax.random.key(0), lm.Mixture(lm.Gaussian("full"), k=3), iris.data)
print(fit, end="\n\n")
print(pd.DataFrame(fit.params.components.means, columns=iris.feature_names).round(2), end="\n\n")
species, components = iris.target_names[iris.target], fit.predict(iris.data).tolist()
print(pd.crosstab(species, pd.Series(components), rownames=["species"], colnames=["component"]))
