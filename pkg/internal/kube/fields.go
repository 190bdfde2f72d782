package kube

// The numbers of the fields that this package reads. They are those of generated.proto
// in k8s.io/api, k8s.io/apimachinery and k8s.io/apiextensions-apiserver, which never change.
const (
	objectMetadata = 1
	objectSpec     = 2
	objectStatus   = 3

	listMetadata = 1

	metaName              = 1
	metaNamespace         = 3
	metaUID               = 5
	metaResourceVersion   = 6
	metaGeneration        = 7
	metaCreationTimestamp = 8
	metaDeletionTimestamp = 9
	metaLabels            = 11
	metaAnnotations       = 12

	nodeSpecPodCIDR      = 1
	nodeSpecPodCIDRs     = 7
	nodeStatusConditions = 4
	nodeStatusAddresses  = 5

	podSpecContainers     = 2
	podSpecHostNetwork    = 11
	podSpecInitContainers = 20
	podStatusPhase        = 1
	podStatusPodIPs       = 12

	definitionSpecVersions     = 7
	definitionStatusConditions = 1

	containerPorts         = 6
	containerRestartPolicy = 24

	portName     = 1
	portNumber   = 3
	portProtocol = 4
)
