"""The data set shared by idioms.R and the tests. Run as a script, it prints the data as CSV."""

import numpy as np
import pandas as pd


def make_idiom_data():
    """Return 120 unsorted rows with missing values in `x`, `z` and `g`."""
    rng = np.random.RandomState(3)
    x, z, complete_column = rng.uniform(0, 10, (3, 120)).round(2)
    data = pd.DataFrame(
        {"x": x, "z": z, "full": complete_column, "w": rng.uniform(1, 3, 120).round(2)}
    )
    data["g"], data["h"] = rng.choice(list("cab"), 120), rng.choice(list("vu"), 120)
    data["k"], data["y"] = rng.randint(1, 4, 120), (x - z + rng.normal(size=120)).round(2)
    for name in "xzg":
        data[name] = data[name].mask(rng.uniform(size=120) < 0.12)
    return data


if __name__ == "__main__":
    print(make_idiom_data().to_csv(index=False), end="")
