"""Fit Fisher's iris measurements, which ship with scikit-learn, and draw the fit. Run by `make demo`.

The figure goes to build/demo.png, or to the path given: docs/figures/demo.png is the README's.
"""

import sys
from pathlib import Path

import jax
import pandas as pd
from matplotlib.figure import Figure
from sklearn.datasets import load_iris

import latentmix as lm
from latentmix import plot

iris = load_iris(as_frame=True)
fit = lm.fit(jax.random.key(0), lm.Mixture(lm.Gaussian("full"), k=3), iris.data)
print(fit, end="\n\n")
print(pd.DataFrame(fit.params.components.means, columns=iris.feature_names).round(2), end="\n\n")
species, components = iris.target_names[iris.target], fit.predict(iris.data).tolist()
print(pd.crosstab(species, pd.Series(components), rownames=["species"], colnames=["component"]))

figure = Figure(figsize=(9, 3.4), layout="constrained")
left, right = figure.subplots(1, 2)
plot.clusters(fit, iris.data, ["petal length (cm)", "sepal length (cm)"], ax=left)
plot.density(fit, iris.data, "petal length (cm)", bins=30, ax=right)
for ax in left, right:
    ax.spines[["top", "right"]].set_visible(False)

path = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "build" / "demo.png"
path.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(path, dpi=110)
print(f"\nThe figure is in {path}")
