package agent

import (
	"github.com/plait-net/plait/pkg/internal/feature"
	"github.com/plait-net/plait/pkg/internal/feature/local"
	"github.com/plait-net/plait/pkg/internal/feature/netpol"
	"github.com/plait-net/plait/pkg/internal/feature/observe"
	"github.com/plait-net/plait/pkg/internal/feature/overlay"
	"github.com/plait-net/plait/pkg/internal/feature/services"
	"github.com/plait-net/plait/pkg/internal/feature/settings"
	"github.com/plait-net/plait/pkg/internal/feature/subnets"
)

// features is all that the agent does. Each comes after those whose part of the engine's Inputs it reads.
var features = []feature.Kind{
	local.Kind,
	settings.Kind,
	subnets.Kind,
	overlay.Kind,
	services.Kind,
	netpol.Kind,
	observe.Kind,
}
