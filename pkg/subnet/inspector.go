package subnet

import (
	"context"
	"io"

	"github.com/sirupsen/logrus"

	"github.com/ib-cni/ib-cni/pkg/ib"
)

// An Inspector only asks the SA questions. Unlike a [Subnet] it joins, leaves and
// subscribes to nothing, so it is safe beside whatever else uses the port.
type Inspector struct{ subnet *Subnet }

// Inspect opens an InfiniBand port's management channel.
func Inspect(ctx context.Context, port Port) (*Inspector, error) {
	quiet := logrus.New()
	quiet.SetOutput(io.Discard)
	sa, err := openClient(ctx, port, quiet, func(ib.Notice) {})
	if err != nil {
		return nil, err
	}
	return &Inspector{&Subnet{port: port, log: quiet, timing: defaultTiming, ctx: ctx, sa: sa}}, nil
}

// Close closes the channel.
func (i *Inspector) Close() error { return i.subnet.sa.close() }

// Ping returns why the SA does not answer, or nil.
func (i *Inspector) Ping() error {
	_, err := i.subnet.supportsSendOnlyFull()
	return err
}

// Broadcast returns a partition's broadcast group or, if there is none, the one that
// [Subnet.JoinBroadcast] would create.
func (i *Inspector) Broadcast(pkey ib.PKey) (group Group, exists bool, err error) {
	group, err = i.subnet.findBroadcast(i.subnet.ctx, pkey.Full())
	return group, group.MLID != 0, err
}
