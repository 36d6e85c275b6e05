# The corpus that ships with qpipe: prose, code, chat, maths and several languages. Needs no network.
source: default
