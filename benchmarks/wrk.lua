-- Posts the lines of a file as JSON bodies, in turn, and prints the outcome as one line of JSON.
-- There is no response() hook: it would make wrk keep every header and body.

function init(args)
  wrk.method = "POST"
  wrk.headers["Content-Type"] = "application/json"
  local requests = {}
  for body in io.lines(args[1]) do
    wrk.body = body
    requests[#requests + 1] = wrk.format()
  end
  -- Without a request() hook wrk builds its request once and never enters Lua again.
  if #requests > 1 then
    local sent = 0
    request = function()
      sent = sent % #requests + 1
      return requests[sent]
    end
  end
end

function done(summary, latency)
  local errors = summary.errors
  io.write(string.format(
    '{"answers": %d, "microseconds": %d, "p50": %d, "p99": %d, "max": %d, ' ..
    '"errors": {"connect": %d, "read": %d, "write": %d, "status": %d, "timeout": %d}}\n',
    summary.requests, summary.duration, latency:percentile(50), latency:percentile(99), latency.max,
    errors.connect, errors.read, errors.write, errors.status, errors.timeout))
end
