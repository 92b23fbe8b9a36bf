local lists = {}

function lists.contains(list, value)
  for _, each in ipairs(list or {}) do
    if each == value then return true end
  end
  return false
end

function lists.filter(list, keep)
  local kept = {}
  for _, each in ipairs(list) do
    if keep(each) then kept[#kept + 1] = each end
  end
  return kept
end

-- Those that `keep` takes, or all if it takes none.
function lists.prefer(list, keep)
  local kept = lists.filter(list, keep)
  return #kept > 0 and kept or list
end

-- cjson writes an empty list as {}, so a record holds nil in its place.
function lists.or_nil(list)
  return #list > 0 and list or nil
end

return lists
