-- wrk's script: GETs of blocks picked uniformly at random. Its arguments are their number and a seed.
local requests = {}

function init(args)
   math.randomseed(tonumber(args[2]))
   for number = 1, tonumber(args[1]) do
      requests[number] = wrk.format("GET", "/blocks/" .. number)
   end
end

function request()
   return requests[math.random(#requests)]
end

function done(summary, latency)
   local errors = summary.errors
   local failed = errors.connect + errors.read + errors.write + errors.status + errors.timeout
   local rate = summary.requests / summary.duration * 1e6
   print(string.format("result %.0f %.1f %d", rate, latency:percentile(99) / 1000, failed))
end
