package main

import (
	"context"

	"github.com/tensorferry/tensorferry/client"
)

func recordedJobs(context.Context, string, string) ([]client.JobStatus, error) { return nil, nil }
