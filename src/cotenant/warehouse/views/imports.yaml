# The sources of imported results.
views:
  imports:
    grain: >-
      One row per table, bundle or set of one load tool's results that was imported.
      Key: subject_id, source.
    from: store.imports t
    columns:
      subject_id: The study that it went into, or the lone run that a bundle held.
      source: The name of its file or folders.
      kind: "table, aiperf, vllm_bench, guidellm, published (it comes with cotenant) or bundle."
      digest: The SHA-256 of what was read from it.
      options: How it was read, with the values that were given or assumed for all its rows.
      unused_columns: >-
        The source's columns that no metric came from. Their cells are in imported_rows.
      imported_at: When it was imported.

  imported_rows:
    grain: >-
      One row per row of an imported table, or per point of a load tool's results.
      Key: subject_id, source, line.
    from: store.imported_rows t
    columns:
      subject_id: The study. With source, it joins to imports.
      source: The name of its file or folders.
      line: Its line in the file, or its number among the results' points.
      run_id: *run_id
      point_id: The point that it became; NULL for a fault's row. Joins to points.
      trial_ids: The fault trials that it became.
      cells: Every cell as it was written, by the source's own column names.
