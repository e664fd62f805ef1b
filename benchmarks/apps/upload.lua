wrk.method = "POST"
wrk.body = string.rep("x", 10000000)
