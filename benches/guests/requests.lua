-- Has wrk print a line once it is warm, and end with another after so many more requests.
local WARM_UP = 200
local left, measured

function init(args)
  measured = tonumber(args[1])
  left = WARM_UP + measured
end

function response(status)
  assert(status == 200)
  left = left - 1
  if left == measured or left == 0 then
    print(left == 0 and "end" or "start")
    io.flush()
  end
  if left == 0 then
    os.exit(0)
  end
end
