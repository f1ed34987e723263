# The raw observations: every request, and every telemetry sample.
views:
  requests:
    grain: "One row per request, warm-up and failed ones too. Key: run_id, request_id."
    from: >-
      store.requests t
      WHERE NOT EXISTS (SELECT FROM store.points p WHERE p.point_id = t.point_id AND p.superseded)
    computed:
      succeeded: t.error_type IS NULL
      started_at: >-
        {{ timestamp_sql("t.start_ns") }}
      ended_at: >-
        {{ timestamp_sql("t.end_ns") }}
    columns:
      run_id: *run_id
      request_id: AIPerf's x_request_id.
      attempt: *attempt
      point_id: Its point; NULL for warm-up. Joins to points, and with tenant to tenant_points.
      tenant: The tenant that it was sent to.
      is_warmup: Whether it was a warm-up request. Those count toward no metric.
      succeeded: Whether it succeeded. Failed requests count toward no latency or throughput.
      error_type: The kind of failure.
      error_message: The failure in words.
      started_at: When it was sent, by the load generator's clock.
      ended_at: When its response ended.
      start_ns: started_at in Unix nanoseconds, with no digit lost.
      end_ns: ended_at in Unix nanoseconds.
      ttft_ms: Time to the first chunk with content.
      itl_ms: "Mean time between tokens: (latency - TTFT) / (output tokens - 1)."
      latency_ms: Time to the last chunk with content.
      chunk_gaps_ms: The time before each chunk after the first.
      input_tokens: Prompt tokens as the server counted them, chat template included.
      output_tokens: Output tokens as the server counted them.
      cached_tokens: Prompt tokens read from the prefix cache.

  device_samples:
    grain: >-
      One row per sample of a device (tenant is NULL) or of a tenant on it.
      Key: run_id, device, tenant, sampled_at.
    from: store.device_samples t
    computed:
      tenant: NULLIF(t.tenant, '')
      energy_counter_j: t.energy_j
      throttle_reasons: >-
        CASE WHEN t.clock_event_mask IS NOT NULL THEN ARRAY(
          SELECT reason FROM ({{ throttle_reasons_sql() }}) r (bit, reason)
          WHERE t.clock_event_mask & bit <> 0) END
      xids: >-
        CASE WHEN t.details ? 'xids'
          THEN ARRAY(SELECT jsonb_array_elements_text(t.details -> 'xids')::integer) END
      mig_instances: t.details -> 'mig_instances'
      processes: t.details -> 'processes'
    columns:
      run_id: *run_id
      attempt: *attempt
      device: The device. In a GPU run, host stands for the node's CPUs and memory.
      tenant: The tenant; NULL in a sample of the whole device.
      sampled_at: When it was taken, by the node's clock.
      utilization_pct: >-
        For a CPU device, how busy its cores were since the previous sample, whoever used them. For
        a GPU, the percentage of the time in which any kernel ran, on however few SMs.
      other_cpu_cores: The device's busy cores that its tenants do not account for.
      cpu_used_cores: A tenant's CPU time per second since the previous sample.
      memory_used_mib: A tenant's resident memory. Pages that tenants share count for each of them.
      missing: For each reading that was tried and is NULL, the reason.
      memory_utilization_pct: >-
        The percentage of the time in which a GPU's memory was read or written.
      gpu_memory_used_mib: The memory in use on a GPU, or by all of a tenant's processes on it.
      sm_utilization_pct: The percentage of the time in which a tenant's kernels ran.
      power_w: The power of the whole physical GPU, never of a tenant or a MIG instance.
      energy_counter_j: The GPU's energy since its driver was loaded. Take differences, not sums.
      sm_clock_mhz: The clock of the GPU's SMs.
      memory_clock_mhz: The clock of the GPU's memory.
      temperature_c: The GPU's temperature.
      clock_event_mask: >-
        NVML's bit mask of the reasons for the GPU's current clocks, harmless ones included.
      throttle_reasons: The names of the reasons in clock_event_mask that mean power or heat.
      xids: XID errors since the sample before; NULL if there was none.
      mig_instances: Each MIG instance's uuid, sms and memory. It is read about once a second.
      processes: >-
        Each GPU process, with its tenant if that is proven. It is read about once a second.
