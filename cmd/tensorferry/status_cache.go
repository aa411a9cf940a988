package main

import "github.com/tensorferry/tensorferry/client"

func printCache(table, *client.Status) {}
