package api

import (
	"context"
	"net/http"

	"github.com/tensorferry/tensorferry/internal/pool/state"
)

type planInput struct {
	RawBody []byte `contentType:"application/yaml"`
}

func (s *Server) addPlanRoute() {
	addRoute(s, route{
		id: "planGraph", method: http.MethodPost, path: "/plans",
		summary: "Say where a graph file would be placed now, and why; this deploys nothing",
	}, func(c *call, in *planInput) (*state.Plan, error) {
		g, err := compile(in.RawBody)
		if err != nil {
			return nil, err
		}
		return c.state.Plan(g), nil
	})
}

// Plan says what deploying a graph file would do now.
func (c *Client) Plan(ctx context.Context, source []byte) (*state.Plan, error) {
	return ask[*state.Plan](ctx, c, request{method: http.MethodPost, path: "/plans", body: bytesBody(yamlType, source)})
}
