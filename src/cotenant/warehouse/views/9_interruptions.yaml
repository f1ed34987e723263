views:
  interruptions:
    grain: >-
      One row each time that a DAG run was stopped, cut off or resumed. Key: subject_id,
      clear_number, event.
    from: store.run_events t WHERE t.event IN ('stopped', 'cut_off', 'resumed')
    columns:
      subject_id: The study, run, node job or simulation. It has no row if it never began.
      dag_id: The DAG.
      dag_run_id: Airflow's id of the DAG run.
      clear_number: How often the DAG run had been cleared by then, by a person or by resuming.
      event: >-
        stopped (by a person), cut_off (a process, pod or service that it needs went away) or
        resumed (it began another attempt by itself).
      cause: What happened, in words.
      noted_at: When it was recorded.
