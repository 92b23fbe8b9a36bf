-- Catches an error, and names the file and the line that it came from.

local bundle = require 'bundle'

local errors = {}

local function place_of(line)
  for i = #bundle.files, 1, -1 do
    local name, first = unpack(bundle.files[i])
    if line >= first then return name .. ':' .. (line - first + 1) end
  end
end

-- Lua's own errors are text that starts with a line of the bundle. Those of Redis are tables without one.
local function describe(problem)
  local text = tostring(type(problem) == 'table' and problem.err or problem)
  local line, rest = text:match('^user_%a+:(%d+): (.*)')
  if line then return 'ERR ' .. rest .. ' (' .. place_of(tonumber(line)) .. ')' end
  -- Redis has no debug library, but `error` tells the line of any caller.
  for level = 3, 6 do
    line = select(2, pcall(error, '', level)):match(':(%d+):')
    if line then return text .. ' (' .. place_of(tonumber(line)) .. ')' end
  end
  return text
end

-- Returns true and what `action` returns, or false and the error's text. Redis undoes nothing that it had written.
function errors.catch(action)
  return xpcall(action, describe)
end

return errors
