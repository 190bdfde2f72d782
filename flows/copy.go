package flows

import (
	"net/netip"

	of "github.com/plait-net/plait/ovs/openflow"
)

// Every dropped packet ends in the Copy table, and some that pass are looked up there on their way. That table
// sends the agent as many copies as a meter allows. Such a meter drops the copy, and never the packet.

// Topic is a reason to copy a packet.
type Topic uint8

// The topics.
const (
	TopicDrop Topic = iota
	// TopicAudit is for a new connection that policies in audit mode pass, and TopicOngoing for its later packets.
	TopicAudit
	TopicOngoing
	// TopicConnection is for the first packet of any other connection.
	TopicConnection
)

// quotas has, for each topic, the copies a second that its senders share, and how many senders can
// have a meter of their own. That has half the rate. Drops have a shared meter for each of three sides.
var quotas = [...]struct{ rate, shared, own int }{
	TopicDrop:       {rate: 200, shared: 3, own: 16},
	TopicAudit:      {rate: 200, shared: 1, own: 4},
	TopicOngoing:    {rate: 40, shared: 1, own: 4},
	TopicConnection: {rate: 1000, shared: 1, own: 4},
}

// metersPerTopic spaces the numbers of the topics' meters.
const metersPerTopic = 25

func (t Topic) term() of.Term { return regTopic.Is(uint64(t)) }

func (t Topic) meter(index int) of.MeterID {
	return FirstMeter + of.MeterID(int(t)*metersPerTopic+index)
}

// OwnRate returns how many copies a second a sender gets through a meter of its own.
func (t Topic) OwnRate() int { return quotas[t].rate / 2 }

// OwnMeters returns the meters that single senders can be given.
func (t Topic) OwnMeters() (ids []of.MeterID) {
	for i := range quotas[t].own {
		ids = append(ids, t.meter(quotas[t].shared+i))
	}
	return ids
}

// TopicOf returns the topic whose copies a meter limits, if it limits any.
func TopicOf(id of.MeterID) (Topic, bool) {
	topic := (id - FirstMeter) / metersPerTopic
	return Topic(topic), id >= FirstMeter && topic < of.MeterID(len(quotas))
}

// CopyMeters returns all meters of the Copy table. A switch should always hold them all: a restarted one numbers the
// kernel's meters in the order of their arrival, and the kernel's cached flows must not meet one of these for a pod's.
func CopyMeters() map[of.MeterID]of.Meter {
	perSecond := func(rate int) of.Meter { return of.Meter{Rate: uint32(rate), Burst: uint32(rate), InPackets: true} }
	meters := map[of.MeterID]of.Meter{}
	for i, quota := range quotas {
		topic := Topic(i)
		for index := range quota.shared {
			meters[topic.meter(index)] = perSecond(quota.rate)
		}
		for _, id := range topic.OwnMeters() {
			meters[id] = perSecond(topic.OwnRate())
		}
	}
	return meters
}

// Sender is where packets come from.
type Sender struct {
	Port of.Port
	// Address is their source if the port is the gateway or the tunnel, which many share.
	Address netip.Addr
}

// NoisySender has a meter of its own for a topic, and so takes nothing from the others' rate.
type NoisySender struct {
	Sender
	Topic Topic
	Meter of.MeterID
}

// Copies says which packets the agent gets copies of. The switch needs CopyMeters first.
type Copies struct {
	Subnets []netip.Prefix
	// Each of these is for one topic, but Drops is for TopicAudit too.
	Drops, Ongoing, Connections bool
	Noisy                       []NoisySender
}

// Flows returns those that make the copies.
func (c Copies) Flows() []of.Flow {
	r := &rules{cookie: KindCopy.Cookie()}
	if c.Drops {
		r.copyDrops(c.Subnets)
	}
	if c.Ongoing {
		r.add(tableAudit, priorityLow, everything, of.Do(copyFor(TopicOngoing)))
		r.toAgent(priorityLow, TopicOngoing.meter(0), TopicOngoing.term())
	}
	if c.Connections {
		// Policy has let these through, and no earlier packet of theirs.
		for _, o := range []origin{originDirect, originUnjudged} {
			r.copyAtCommit(priorityCopy, TopicConnection, copied, state(of.CTNew, 0), marked(o))
		}
		r.toAgent(priorityLow, TopicConnection.meter(0), TopicConnection.term())
	}
	for _, noisy := range c.Noisy {
		// The other topics stop with the flows that lead to them, but a dropped packet comes here in any case.
		if c.Drops || noisy.Topic != TopicDrop {
			r.copyApart(noisy)
		}
	}
	return r.flows
}

func (r *rules) copyDrops(subnets []netip.Prefix) {
	r.toAgent(priorityNormal, TopicDrop.meter(0), TopicDrop.term(), from(sidePod))
	r.toAgent(priorityNormal, TopicDrop.meter(1), TopicDrop.term(), from(sideGateway))
	r.toAgent(priorityLow, TopicDrop.meter(2), TopicDrop.term())

	r.add(tableAudit, priorityNormal, of.Where(state(of.CTNew, 0)), of.Do(copyFor(TopicAudit)))
	r.toAgent(priorityLow, TopicAudit.meter(0), TopicAudit.term())

	// A call to a Service without endpoints passes, for the host to refuse it.
	for _, subnet := range subnets {
		f := familyOf(subnet.Addr())
		for _, protocol := range []Protocol{TCP, UDP, SCTP} {
			r.copyAtCommit(priorityCopy+1, TopicDrop, dropRefused,
				marked(originUnjudged), to(sideGateway), f.packets(), f.dst.Addr(Gateway(subnet)),
				of.IPProto.Is(uint64(protocol)), portFields[protocol].Is(RefusingPort))
		}
	}
}

func (r *rules) copyApart(noisy NoisySender) {
	terms := []of.Term{noisy.Topic.term(), inPort(noisy.Port)}
	if !noisy.Address.IsValid() {
		r.toAgent(priorityHigh, noisy.Meter, terms...)
		return
	}
	f := familyOf(noisy.Address)
	r.toAgent(priorityHigher, noisy.Meter, append(terms, f.packets(), f.src.Addr(noisy.Address))...)
}

// toAgent copies the packets that fit the terms.
func (r *rules) toAgent(priority uint16, meter of.MeterID, terms ...of.Term) {
	own := &rules{cookie: cookie(KindCopy, uint64(meter))}
	own.add(tableCopy, priority, of.Where(terms...), of.Do(of.ToController(meter)))
	// No packet fits this flow. OVS refuses or deletes it for want of the meter, where it would run the other unmetered.
	own.add(tableCopy, priorityLow, of.Where(regTopic.Is(uint64(meter))), of.Instructions{}.Metered(meter))
	r.flows = append(r.flows, own.flows...)
}

// copied stands in regReason for a packet that has been copied for no reason but that it is new.
const copied Drop = 0xff

// copyAtCommit copies the packets that fit the terms unless they have been, and then has them looked up again.
func (r *rules) copyAtCommit(priority uint16, topic Topic, why Drop, terms ...of.Term) {
	match := of.Where(append(terms, regReason.Is(0))...)
	r.add(tableCommit, priority, match, of.Do(of.Set(why.term()), copyFor(topic), of.Resubmit(tableCommit)))
}

// copyFor looks a packet up in the Copy table, and leaves its registers as they were.
func copyFor(topic Topic) of.Action { return of.Clone(of.Set(topic.term()), of.Resubmit(tableCopy)) }

// copies adds what the tables of copies hold while none are made.
func (n Node) copies(r *rules) {
	r.add(tableAudit, priorityMiss, everything, of.Instructions{})
	r.add(tableCopy, priorityMiss, everything, of.Instructions{})
}

// OnlyCopies reports whether a flow has no bearing on where a packet goes.
func OnlyCopies(table of.Table, c of.Cookie) bool {
	return table == tableAudit || table == tableCopy || KindOf(c) == KindCopy
}
