package cni

import (
	"errors"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/plait-net/plait/pkg/api"
)

const (
	// The specification's error codes for STATUS.
	codeNotAvailable        = 50
	codeLimitedConnectivity = 51

	// The specification leaves the codes from 100 on to the plugin.
	codeSubnetFull = 100
)

// cniCodes has the CNI error code for each of the agent's that has one.
var cniCodes = map[api.Code]uint{
	api.CodeUnavailable: types.ErrTryAgainLater,
	api.CodeInvalid:     types.ErrInvalidEnvironmentVariables,
	api.CodeUnknown:     types.ErrUnknownContainer,
	api.CodeStorage:     types.ErrIOFailure,
	api.CodeFull:        codeSubnetFull,
}

// withCNICode turns an error of the agent into one with a CNI code. Other errors pass unchanged.
func withCNICode(err error) error {
	var agentErr *api.Error
	if !errors.As(err, &agentErr) {
		return err
	}
	code, ok := cniCodes[agentErr.Code]
	if !ok {
		return err
	}
	message := err.Error()
	if code == types.ErrTryAgainLater {
		message = "try again later: " + message
	}
	return types.NewError(code, message, "")
}

// isUnavailable reports whether an error says that the agent is down or not ready.
func isUnavailable(err error) bool {
	var agentErr *api.Error
	return errors.As(err, &agentErr) && agentErr.Code == api.CodeUnavailable
}
