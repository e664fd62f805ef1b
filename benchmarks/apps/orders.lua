-- A 1 KB JSON POST. No two requests have the same path or query.
local items = {}
for i = 1, 16 do
  items[i] = string.format('{"sku":"item-%04d","name":"Product number %02d","quantity":%d}', i, i, i)
end
local body = '{"note":"leave it at the door","items":[' .. table.concat(items, ",") .. "]}"
local number = os.time() % 100000 * 10000000

function init()
  wrk.headers["Content-Type"] = "application/json"
end

function request()
  number = number + 1
  local path = string.format("/users/%d/orders?source=web&trace=%d", number, number)
  return wrk.format("POST", path, nil, body)
end
