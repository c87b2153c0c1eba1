"""Generated loan applicants, and who of them defaults. No row is a real person."""

import numpy as np
import pandas as pd
from scipy.special import expit

from bench import generator

EMPLOYMENT = ("salaried", "temporary", "self-employed", "retired")
HOUSING = ("rents", "mortgage", "owns", "with family")
PURPOSES = ("car", "home", "study", "business", "debts", "other")
REGIONS = ("north", "east", "south", "west", "capital")
CHANNELS = ("branch", "web", "broker")
RECORDS = ("clean", "late", "arrears")


def applicants(count: int, split: int) -> tuple[pd.DataFrame, np.ndarray]:
    """A table of 20 columns, and whether each applicant defaults."""
    rng = np.random.default_rng(generator("credit", split).initial_seed())
    table = _true_facts(count, rng)
    defaults = rng.random(count) < risk(table)
    # The lender does not learn all of it. Those with little to show say least.
    table.loc[rng.random(count) < np.where(table.savings < 2000, 0.3, 0.05), "savings"] = np.nan
    table.loc[rng.random(count) < np.where(table.age < 26, 0.4, 0.04), "bureau_score"] = np.nan
    table.loc[rng.random(count) < 0.06, "employment"] = np.nan
    return table, defaults


def _true_facts(count: int, rng: np.random.Generator) -> pd.DataFrame:
    # Two hidden traits make the columns correlate.
    means, care = rng.normal(size=(2, count))

    def noisy(centre: np.ndarray | float, spread: float) -> np.ndarray:
        return np.asarray(rng.normal(centre, spread, count))

    def one_of(names: tuple[str, ...], shares: list[float] | None = None) -> pd.Categorical:
        return pd.Categorical(rng.choice(names, count, p=shares), names)

    age = noisy(42 + 5 * means, 12).clip(19, 80).astype(int)
    income = np.exp(noisy(10.5 + 0.4 * means, 0.2)).round(-2)
    amount = (income * np.exp(noisy(-1.2, 0.5))).round(-2)
    months = rng.choice([12, 24, 36, 48, 60], count)
    record = np.digitize(noisy(-care, 1), [1.3, 2.4])
    return pd.DataFrame(
        {
            "age": age,
            "income": income,
            "savings": np.exp(noisy(8.3 + 0.7 * means + 0.5 * care, 0.8)).round(-1),
            "employment": one_of(EMPLOYMENT, [0.5, 0.25, 0.15, 0.1]),
            "years_in_job": ((age - 18) * rng.beta(1.2, 3, count)).astype(int),
            "housing": one_of(HOUSING, [0.4, 0.3, 0.2, 0.1]),
            "dependants": rng.poisson(1.0, count),
            "region": one_of(REGIONS),
            "amount": amount,
            "months": months,
            "instalment": (amount * (1 / months + 0.005)).round(),
            "purpose": one_of(PURPOSES),
            "channel": one_of(CHANNELS, [0.3, 0.4, 0.3]),
            "guarantor": rng.random(count) < 0.3,
            "bureau_score": noisy(650 + 60 * care + 15 * means, 30).round(),
            "card_use": expit(noisy(-0.3 - 0.8 * care, 0.9)).round(2),
            "open_loans": rng.poisson(np.exp(0.5 - 0.3 * care)),
            "enquiries": rng.poisson(np.exp(0.3 - 0.4 * care)),
            "record": pd.Categorical.from_codes(record, RECORDS),
            "account_years": ((age - 18) * rng.beta(2, 2, count)).astype(int),
        }
    )


def risk(table: pd.DataFrame) -> np.ndarray:
    """The chance of default. Most causes act only together, or stand in for each other."""
    stretched = 12 * table.instalment / table.income > 0.13
    cushioned = (table.savings > 8000) | table.guarantor | (table.housing == "owns")
    unsteady = table.employment.isin(["temporary", "self-employed"]) | (table.years_in_job < 2)
    borrowing = (table.card_use > 0.6) | (table.open_loans > 2) | (table.enquiries > 2)
    speculative = table.purpose.isin(["business", "debts"])
    log_odds = (
        -3.0
        + 3.0 * (stretched & ~cushioned)
        + 2.5 * (unsteady & borrowing)
        # A broker finds the worse of the speculative loans, and the better of the others.
        + 1.5 * (speculative == (table.channel == "broker"))
        + 1.5 * ((table.dependants > 1) & (table.housing == "rents"))
        + 1.0 * (table.record == "late")
        - (table.bureau_score - 650) / 150
    )
    # The knock-out rule: with arrears nothing else counts.
    return np.where(table.record == "arrears", 0.99, expit(log_odds))
