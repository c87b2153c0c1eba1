def model(rows):
    return rows.income / 4 + rows.debt * (rows.home == "rent") - 2 * (rows.home == "own")
